from mltop.cli.main import main

main()
