"""The child process. It writes its id, and then answers each line of JSON by the `answer` of the job that it is given.

To start quickly, neither it nor a job imports ternkit.
"""

import faulthandler
import json
import os
import runpy
import signal
import sys


def _main(job: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process at the terminal
    answer = runpy.run_path(job)["answer"]
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        seconds, arguments = json.loads(line)
        # This timer needs no GIL, so it also ends one long operation, and it outlives a parent that is killed.
        faulthandler.dump_traceback_later(seconds, exit=True)
        print(json.dumps(answer(**arguments)), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _main(sys.argv[1])
