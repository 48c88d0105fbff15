"""Arguments that make the command's models small."""

MOBILENET = "--set stem=4 --set blocks=[[8,2]] --batch-size 8 --evaluations 1"
GPT = "--model gpt --set width=8 --set depth=2 --set heads=2 --context 16 --evaluations 1"
