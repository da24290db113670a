from mnmt.cli.main import main

main()
