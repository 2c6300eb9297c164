from pathlib import Path

import koja.testing

CONF = Path(__file__).with_name("conf")


def test_kills_workers_and_device_counts_do_not_change_the_model(tmp_path):
    koja.testing.check_contract(["data=spirals", "max_ticks=4000"], tmp_path, config_dir=CONF)
