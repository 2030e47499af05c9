"""Pure functions from a tag and data to `Summary.Value`s, one kind or family of kinds a file.

They raise `ValueError` with what they expected and what came; the writer adds the tag.
"""
