# What reads a model's folder and its data needs no LibTorch.
set(_plain folder.cpp gpt_spec.cpp model_config.cpp rope.cpp rope_keys.cpp same_values.cpp
           specs.cpp ../data/token_file.cpp)
tessera_target(tessera_model_files LAYER SOURCES ${_plain} LINK tessera_config tessera_files)

tessera_target(tessera_models LAYER PCH torch
               SOURCES decoder.cpp gpt.cpp layers.cpp llama.cpp pretrained.cpp save_pretrained.cpp
                       ../data/token_dataset.cpp
               LINK tessera_model_files tessera_engine)
