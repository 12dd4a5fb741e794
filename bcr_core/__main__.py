from bcr_core.cli import main

main()
