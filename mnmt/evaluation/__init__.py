"""What `mnmt.evaluate` returns. The modules of this package are private.

`api.py` is that function. In the order of its work: `systems.py` finds the models and `sets.py` the text. `decoder.py`
translates, and `scores.py` scores one model. `results.py` compares the models, `layout.py` makes the tables, and
`outputs.py` writes the files.
"""

from mnmt.evaluation.report import Evaluation
from mnmt.evaluation.results import Figure, Result

__all__ = ["Evaluation", "Figure", "Result"]
