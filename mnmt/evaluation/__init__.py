"""What `mnmt.evaluate` returns. The modules of this package are private.

`api.py` is that function. In the order of its work: `systems.py` finds the models and `sets.py` the text. `decoder.py`
translates, or `given.py` reads another system's translations, and `scores.py` scores them. `results.py` compares the
systems, `layout.py` makes the tables, and `outputs.py` writes the files.
"""

from mnmt.evaluation.report import Evaluation
from mnmt.evaluation.results import Figure, Result

__all__ = ["Evaluation", "Figure", "Result"]
