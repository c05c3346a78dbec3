"""The parts of tools/bench.py. The programs that it starts and times are in programs/."""
