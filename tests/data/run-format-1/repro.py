# A command. Written by hangbisect.
import os

os.environ['HSA_XNACK'] = '1'

import os, signal, sys
command = ['sh', '-c', 'test 48 -lt 33 -o a = b']
for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(ignored, signal.SIG_DFL)
print("[phase] op", flush=True)
try:
    os.execvp(command[0], command)
except OSError as error:
    print("cannot start", command[0] + ":", error.strerror, file=sys.stderr)
    sys.exit(125)
