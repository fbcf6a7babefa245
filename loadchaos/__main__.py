from loadchaos.cli import main

main()
