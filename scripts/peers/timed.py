"""Import torch and Lightning as train.py does, print the time, and run a script: python timed.py SCRIPT ..."""

import runpy
import sys
import time

from sgmcmc.cli.startup import import_libraries

import_libraries()
print(time.time(), flush=True)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
