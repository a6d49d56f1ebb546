from cumulon.cli.main import main

main()
