# What reads a model's folder and its data needs no LibTorch.
set(_plain adapter_folder.cpp companions.cpp folder.cpp gpt_spec.cpp model_config.cpp rope.cpp
           rope_keys.cpp same_values.cpp specs.cpp ../data/packing.cpp ../data/token_file.cpp)
tessera_target(tessera_model_files LAYER SOURCES ${_plain} LINK tessera_config tessera_files)

tessera_target(tessera_models LAYER PCH torch
               SOURCES decoder.cpp gpt.cpp head_loss.cpp layers.cpp llama.cpp pretrained.cpp
                       records.cpp save_pretrained.cpp ../data/token_dataset.cpp
               LINK tessera_model_files tessera_engine)
