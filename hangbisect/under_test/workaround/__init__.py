"""The source of `workaround.py`. We only read it as text: ../text.py copies the definitions that are in use.

So all of these modules share one namespace, and torch is named only inside functions. `a` is always the
arguments of one call of an aten op, by their names in its schema.
"""
