# entoscope run examples/lens.yaml head_logit_lens --out runs

# What each head of each layer points at, at the last position.
head_logit_lens:
  prompt: The capital of France is
  method: {type: logit_lens}
  top_k: 5
  source:
    activation: attn.z
    location: [layer, head, position]
    filter: [{position: -1}]

# What neuron 373 of each layer writes. Weights need no prompt.
neuron_parameter_lens:
  method: {type: parameter_lens, projection: unembedding}
  top_k: 5
  source:
    activation: mlp.post
    location: [layer, neuron]
    filter: [{neuron: 373}]

# The stream through the published translators. For your own, add `translators: FOLDER` to the method.
stream_tuned_lens:
  prompt: The capital of France is
  method: {type: tuned_lens}
  top_k: 5
  source:
    activation: resid.post
    location: [layer, position]
