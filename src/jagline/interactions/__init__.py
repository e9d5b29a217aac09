"""The input of the recipes that learn from what users did: logs, sequences, labelled histories and `--items`.

`_packing.write_rows` packs any of them into a store of rows with their histories beside it, which
`_histories.Rows` opens. Nothing here imports torch.
"""
