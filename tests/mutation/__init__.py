"""`make mutate`: plants one small bug at a time in a package, and counts how many the tests notice.

`mutants.py` makes the bugs, and `__main__.py` runs the tests on them.
"""
