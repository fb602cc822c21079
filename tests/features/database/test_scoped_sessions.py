"""The search for a program's scoped sessions, from many threads at once."""

import subprocess
import sys

# In a process of its own, where nothing else makes or drops a reference to the class.
PROGRAM = """
import gc, sys
from concurrent.futures import ThreadPoolExecutor
from tidings._features.sqlalchemy import scopes

gc.collect()
scopes.look()
searches, search = [], gc.get_referrers
gc.get_referrers = lambda *kinds: searches.append(1) or search(*kinds)
sys.setswitchinterval(1e-6)
with ThreadPoolExecutor(8) as threads:
    list(threads.map(lambda _: [scopes.end_thread() for _ in range(2000)], range(8)))
print(len(searches))
"""


def test_calls_that_end_together_neither_fail_nor_set_off_a_search_of_the_heap():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False)
    assert (done.stdout.strip(), done.stderr) == ("0", "")
