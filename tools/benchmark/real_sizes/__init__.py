"""Other people's models as they are deployed: at real sizes, and mostly in half precision.

schedule.py drives the processes. graphs.py and compiled.py are those processes, service.py is what
they share, and models.py and decoder.py have the workloads.
"""
