# These only translate, and are tested through Python, so the C++ tests' builds leave them out.
target_sources(foveal PRIVATE
  attention.cpp
  attention_function.cpp
  group_query_attention.cpp
  kv_cache.cpp
  multi_head_attention.cpp
  operands.cpp
  projection.cpp)
