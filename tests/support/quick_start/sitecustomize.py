"""Python runs this as it starts each process of a test, unless pytest has --full.

Importing PyTorch and exiting again takes twice as long with the garbage collector's passes over all objects.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
