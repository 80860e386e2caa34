# What reads and checks a program needs no LibTorch.
tessera_target(tessera_exported_program LAYER SOURCES program/*.cpp LINK tessera_files)

tessera_target(tessera_exported LAYER PCH torch SOURCES *.cpp
               LINK tessera_exported_program tessera_engine)
