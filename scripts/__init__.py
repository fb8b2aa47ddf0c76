"""Development tools behind `make run` and the tests. They are not part of the installed package."""
