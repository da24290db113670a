"""The trainer. `mnmt train` passes through these files, in this order:

recipe.py, stage.py   what to train
run.py, folder.py     the stages in turn, and what they keep on the disk
loop.py               one stage: updates, and between them the log, validations and checkpoints
feed.py, batch.py     the pairs of each update, as tensors of a few fixed shapes
update.py, forward.py the passes through the network
objectives.py         the loss
optimizer.py          the step

Everything else that a stage can do is in `mnmt.methods`, behind the interface in method.py.
"""
