"""CrossConST's rivals, back-translation and distillation. The trainer runs without any of them.

Each file is one method, and its name is what a recipe calls it. A new one is a file that sets `METHOD` to a subclass of
`mnmt.training.method.Method`. Nothing else has to know of it.
"""
