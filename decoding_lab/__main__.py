from decoding_lab.cli import main

main()
