from turnout._cli import main

main()
