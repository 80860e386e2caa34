"""The parts of make_tokens.py, in the order in which data passes through them.

inputs      reads files as text or as JSON values
records     brings every published form of a record to one of three
template    renders a chat in the form that the chat template understands
marks       are put into copies of a chat by the next two
omissions   finds what the template left out
answers     finds the assistant's turns in what it wrote
encoder     turns text into ids, and masks them
token_file  writes them
report      tells the user what was refused, left out and trained
"""
