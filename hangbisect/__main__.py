from hangbisect.cli import main

main()
