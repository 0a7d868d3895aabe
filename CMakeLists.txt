cmake_minimum_required(VERSION 3.16.3...3.28)

project(HyperCombiner)

# The project has no public address yet: example.org is a placeholder, here and in HyperCombiner.json.
set(EXTENSION_HOMEPAGE "https://example.org/HyperCombiner")
set(EXTENSION_CONTRIBUTORS "The HyperCombiner developers")
set(EXTENSION_DESCRIPTION "Localises prostate cancer on MRI and PET, with a combining rule that you can see and change. For research only.")
set(EXTENSION_ICONURL "https://example.org/HyperCombiner/Resources/Icons/HyperCombiner.png")
set(EXTENSION_SCREENSHOTURLS "https://example.org/HyperCombiner/screenshot.png")
set(EXTENSION_DEPENDS "PyTorch")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

# Ships every file in the calling directory, except hidden files, caches and build metadata.
function(add_scripted_module name)
  file(GLOB_RECURSE resources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
  list(FILTER resources EXCLUDE REGEX "(^|/)\\.|__pycache__|\\.egg-info|CMakeLists")
  set(scripts ${resources})
  list(FILTER scripts INCLUDE REGEX "\\.py$")
  list(FILTER resources EXCLUDE REGEX "\\.py$")
  slicerMacroBuildScriptedModule(NAME ${name} SCRIPTS ${scripts} RESOURCES ${resources} WITH_GENERIC_TESTS)
endfunction()

add_subdirectory(CombinerSeg)
add_subdirectory(RuleExplorer)

# The script finds the engine one directory above its own.
install(
  FILES Resources/headless.py LICENSE
  DESTINATION ${Slicer_INSTALL_QTSCRIPTEDMODULES_LIB_DIR}/Resources
  COMPONENT RuntimeLibraries
)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
