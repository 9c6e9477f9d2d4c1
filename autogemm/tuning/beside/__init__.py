"""Tuning beside a running program.

cells        what the program has met untuned: when each is worth tuning, and when its winner may take over
borrowing    a kernel from another size, which serves a fusion's cell meanwhile
link         the program's end of the connection to the tuner, which grants the pauses
tuner        the process that plans, builds and stores. A thread would hold the program's GIL for that.
slow_builds  builds CUTLASS's kernels meanwhile, on the cards that need them
paused       times only while the program stands still
notice       tells the user why the program waits
"""
