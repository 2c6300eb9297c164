import signal

import optuna
from support import TOY, koja, summary, survivors, weights

from koja.testing import Process

SPACE = "model.lr=tag(log,interval(1e-5,3e-2))", "data.batch_size=10,20,0", "seed=int(interval(0,3))"


def search(folder, trials=12):
    return "train", "-m", *TOY, *SPACE, f"sweep.trials={trials}", f"hydra.sweep.dir={folder}"


def study(folder):
    return optuna.load_study(study_name="koja", storage=f"sqlite:///{folder}/study.db")


def test_a_search_prunes_outlives_failed_trials_and_is_the_same_after_kills(tmp_path):
    unbroken, broken, slow = tmp_path / "unbroken", tmp_path / "broken", {"TOY_FAULT": "sleep0.004:step:*"}
    result = koja(*search(unbroken), code=1, env=slow)
    trials = study(unbroken).trials
    assert {own.state.name for own in trials} == {"COMPLETE", "PRUNED", "FAIL"}
    assert all((own.state.name == "FAIL") == (own.params["data.batch_size"] == "0") for own in trials)
    assert all(max(own.intermediate_values) <= 240 for own in trials if own.state.name == "PRUNED")
    best = f"trial-{study(unbroken).best_trial.number:03}"
    assert summary(unbroken / best)["metrics"]["val/loss"] == min(
        own.value for own in trials if own.state.name == "COMPLETE"
    )
    assert best in result.stdout

    for number in [own.number for own in trials if own.state.name != "FAIL"][1::4]:
        with Process(search(broken), env=slow) as process:
            assert process.wait_until((broken / f"trial-{number:03}" / "train.log").exists)
            process.send(signal.SIGKILL, group=True)
            assert not survivors(process)
    with Process(search(broken)) as process:
        assert "Traceback" not in process.wait().stderr
    assert [(own.params, own.state, own.value) for own in study(broken).trials] == [
        (own.params, own.state, own.value) for own in trials
    ]
    assert weights(broken / best) == weights(unbroken / best)
    assert "other arguments" in koja(*search(broken), "max_ticks=600", code=2).stderr


def test_a_metric_that_should_rise_is_maximised(tmp_path):
    space = "model.lr=interval(1e-3,2e-2)", "max_ticks=192", "sweep.trials=2", "sweep.parallel=2"
    koja("train", "-m", "experiment=sae_tiny", *space, f"hydra.sweep.dir={tmp_path}")
    values = [summary(run)["metrics"]["val/explained_variance"] for run in tmp_path.glob("trial-*")]
    assert study(tmp_path).best_value == max(values) > min(values)


def test_a_search_that_was_all_refused_starts_anew_and_tries_no_values_twice(tmp_path):
    command = (
        "train",
        "-m",
        *TOY,
        "model.lr=shuffle(0.01,0.02)",
        "max_ticks=20",
        "sweep.trials=4",
        f"hydra.sweep.dir={tmp_path}",
    )
    koja(*command, "data.micro_batch_size=0", code=1)
    assert "ends after 2 trials" in koja(*command).stderr
    assert sorted(own.params["model.lr"] for own in study(tmp_path).trials if own.value) == ["0.01", "0.02"]
