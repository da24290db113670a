"""Trains one stage of the multi30k recipe from new weights, and waits for a line of input after each few updates.

    python turns.py FOLDER OUT STAGE UPDATES_IN_A_TURN

It is the whole training loop, by the public interface, so it serves whichever release is on PYTHONPATH.
"""

import sys

import mnmt
from mnmt.terminal import console

folder, out, name, updates = sys.argv[1:]
recipe = mnmt.load_recipe("multi30k", [f"data.folder={folder}"])
changes = {"start_from": None, "log_every": int(updates), "save_every": 10**9, "validate_every": 10**9}
stage = recipe.stages[name].model_copy(update=changes)


def wait_at_log_lines(text, *_, **__):
    if f"{name} train " in str(text):
        print(mnmt.__file__, flush=True)
        if not sys.stdin.readline():
            sys.exit()


console.print = wait_at_log_lines
mnmt.train(recipe.model_copy(update={"stages": {name: stage}}), out)
