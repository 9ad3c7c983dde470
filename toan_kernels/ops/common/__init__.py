"""What several ops share: the checks of arguments, their layout, and the way to a plan."""
