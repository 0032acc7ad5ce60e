"""The lightning indexer on the CPU.

plan_blocks     checks the lengths, and cuts each sequence's queries into blocks      (blocks.py)
score_keys      finds a block's scores, with prefill's Q K^T microkernel              (scoring.py)
list_best       picks one query's best keys from its scores, and sorts them           (selection.py, sorting.py)
"""
