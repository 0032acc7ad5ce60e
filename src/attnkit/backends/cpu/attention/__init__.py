"""FlashAttention on the CPU. Start with `prefill`.

    launch            plans each call, loads the stages that it needs, and starts the threads
    resizing          a launcher whose sizes change from call to call
    worker            each thread's loop over work tiles: split-KV, the merge, shared prefixes, and the final division
    prefill           the kernel for many query rows
    decode            the kernel for a few
    quantised_decode  the decode kernel for quantised caches; `key_scales` reads their scales
    int8_prefill      the prefill kernel with int8 GEMMs, for `precision="int8"` and for int8 queries
    rows              GQA packing, and the mask
    block_map         sparse attention: skips hidden tiles, and masks only edge tiles
    dense_masks       sums up a dense mask or a bias in a block map, and masks edge tiles
    dense_lists       turns `key_indices` into a dense mask, where few heads share long lists
    softmax           the online softmax, and the merge of partial results
    score_options     softcap, ALiBi, biases and explicit masks, and their derivatives
    programs          compiles flex_attention's score_mod and mask_mod, and their derivatives
    dropout           draws dropout's mask, and applies it in both passes
    operands          finds q, k and v in any storage, paged or not, and packs them
    quantisation      scales and offsets of a quantised cache, and int8 probabilities
    records           the arguments, and each thread's workspace
    backward          the backward pass

A stage is a step that is compiled apart, and called by its address with `invoke`. So variants add up rather than
multiply, and a call compiles only the stages that it uses.
"""
