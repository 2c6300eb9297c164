"""Check a recipe, koja's or your own, against the resume contract, with real processes and real signals.

def test_my_recipe(tmp_path):
    koja.testing.check_contract(["data=mine", "model=mine", "max_ticks=600"], tmp_path, config_dir="conf")

`check_against_stock` takes the same arguments, and checks that koja trains the model that stock Lightning would.
"""

from koja.testing.contract import Contract, ContractError, check_against_stock, check_contract, tiny_presets
from koja.testing.process import Process, Result

__all__ = ["Contract", "ContractError", "Process", "Result", "check_against_stock", "check_contract", "tiny_presets"]
