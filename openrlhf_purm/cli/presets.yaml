# Each paper's recipe, as flags. `train` is for `purm train`; `reward` is for the commands that apply a penalty.
purm-paper:
  train:
    rm: {method: purm, options: {sigma_prior: 0}}
    data: {tokenizer_chat_template: question-answer}
  reward:
    penalty: {uncertainty: overlap, window: 1000000, weight: 10, raw_units: true}

bnrm-paper:
  train:
    rm: {method: bnrm}
    adam: {lr: 5.0e-5}
    train: {max_epochs: 2}
    ds: {lora: {rank: 32, alpha: 64}}
  reward:
    # The paper trains on the mean alone. BNRM's standard deviation is logged beside it.
    penalty: {uncertainty: std, weight: 0, raw_units: true}
