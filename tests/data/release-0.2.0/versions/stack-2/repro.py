# A command. Written by hangbisect.
import faulthandler, resource

faulthandler.enable()  # SIGABRT then prints the stack
# Under any other limit, ROCm spends minutes on a core dump, and aborts where it would have raised.
resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


import os
os.environ["PYTHONFAULTHANDLER"] = "1"  # for any Python below

import os, signal, sys
command = ['sh', '-c', 'test 8 -lt $LIMIT']
for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored, signal.SIG_DFL)
print("[phase] op", flush=True)
try:
    os.execvp(command[0], command)
except OSError as error:
    print("cannot start", command[0] + ":", error.strerror, file=sys.stderr)
    sys.exit(125)
