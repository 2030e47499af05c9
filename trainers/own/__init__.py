"""`Run`: a loop that the user owns, in any framework."""
