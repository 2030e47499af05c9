"""The only code that looks into the user's objects. It imports no framework.

`places.find` lists what some code can reach. A `watch.Watch` tells which of those values have
changed, and saves and restores them. What a change means is for the caller to decide.
"""
