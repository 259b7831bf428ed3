"""One module for each command, with its flags and its `main`, and folders for what they share.

Every run imports all the commands, so each imports numpy and the compiler only inside `main`.
That keeps help, completion and an unchanged build quick, and working without the compiler.
"""
