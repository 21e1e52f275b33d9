// The program built from probe_main.cpp travels inside the library, so that nothing has to be
// installed beside it.
asm(R"(
  .pushsection .rodata
  .hidden headrace_gds_probe_begin, headrace_gds_probe_end
  .globl headrace_gds_probe_begin, headrace_gds_probe_end
headrace_gds_probe_begin:
  .incbin ")" HEADRACE_GDS_PROBE R"("
headrace_gds_probe_end:
  .popsection
)");
