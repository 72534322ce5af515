"""Code that is sent to the nodes as text, and runs there on Python 3.8 or newer. The controller never imports it."""
