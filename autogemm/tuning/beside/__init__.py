"""Tuning beside a running program.

cells   what the program has met untuned: when each cell is worth tuning, and when its winner may take over
link    the program's end of the connection to the tuner, which grants the pauses
tuner   the process that plans, builds and stores. A thread would hold the program's GIL for that.
paused  times only while the program stands still
notice  tells the user why the program waits
"""
