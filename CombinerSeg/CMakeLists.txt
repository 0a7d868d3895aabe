add_scripted_module(CombinerSeg)

if(BUILD_TESTING)
  slicer_add_python_unittest(SCRIPT CombinerSeg.py)
endif()
