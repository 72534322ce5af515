"""Things to look at: the figures behind `orch top`, and the page that `orch report` writes."""
