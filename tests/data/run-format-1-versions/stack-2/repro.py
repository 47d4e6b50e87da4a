# A command. Written by hangbisect.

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
