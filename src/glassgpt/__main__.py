from glassgpt.cli import main

main()
