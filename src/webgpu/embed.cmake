# Writes the WGSL pieces in FOLDER into the C++ file OUTPUT.
file(GLOB files ${FOLDER}/*.wgsl)
set(entries "")
foreach(path IN LISTS files)
  get_filename_component(name ${path} NAME_WE)
  file(READ ${path} text)
  string(APPEND entries "      {\"${name}\", R\"wgsl(${text})wgsl\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"webgpu/shader.hpp\"

std::span<const foveal::webgpu::Piece> foveal::webgpu::pieces() {
  static constexpr Piece kPieces[] = {
${entries}  };
  return kPieces;
}
")
