"""The input of the recipes that learn from what users did: logs, sequences, labelled histories and `--items`.

`_layouts` finds what a file holds, and `_reading` reads its cells by the rules of `jagline.features`. `_logs` and
`_examples` turn the rows into histories, which `_packing` writes and `_histories` opens. No module here imports torch.
"""
