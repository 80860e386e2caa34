find_package(Boost REQUIRED CONFIG COMPONENTS program_options)

tessera_target(tessera_launch LIBRARY SOURCES launch/*.cpp)
tessera_target(tessera_models LIBRARY PCH torch SOURCES models/*.cpp LINK tessera_modules)
