# Makes the source of fused.wasm from that of simd.wasm: add_tiles then multiplies and adds in one instruction of relaxed SIMD.
# No other routine changes, since merging has to round alike on every machine.
/(export "add_tiles")/,/br_if $eachRows/ {
  s/(f32x4.add \((local.get $[a-z0-9]*)\) (f32x4.mul \((local.get $v) (local.get $[a-z]*)\)))/(f32x4.relaxed_madd \2 \1)/
}
