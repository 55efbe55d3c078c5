"""The planners that cut a mask into tiles on the host: one in C++, and a reference in numpy."""
